cors_origins: ["${PAGE_ORIGIN:-http://localhost:8080}"]

keys:
  - {name: web, key: "${WEB_KEY}", models: [helper], requests_per_minute: 120}

agents:
  helper:
    tools: [calculator, current_time]
    system_prompt_extra: Be brief.
