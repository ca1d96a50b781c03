"""The shop's application. It asks the agent on behalf of two customers: python app.py [GATEWAY_URL]"""

import json
import sys
import time
from typing import Any

import httpx
import openai

GATEWAY = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
TOKENS = {"ann": "token-of-ann", "bo": "token-of-bo"}  # a real application gets each when its customer signs in

gateway = httpx.Client(base_url=GATEWAY)
client = openai.OpenAI(base_url=f"{GATEWAY}/v1", api_key="none")


def ask(user: str, question: str) -> None:
    """You are the customer, when the gateway asks them to confirm a call."""
    print(f"\n{user}: {question}")
    messages = [{"role": "user", "content": question}]
    while True:
        text, report = answer(user, messages)
        if report["stop_reason"] != "confirmation":
            break
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": input(f"{user}: ")}]
    for file in report["files"]:
        print(f"{file['path']}: {file['url']}")


def answer(user: str, messages: list[Any]) -> tuple[str, dict[str, Any]]:
    """Print the answer as it comes. Returns its text, and the gateway's report of the turn."""
    stream = client.chat.completions.create(
        model="support",
        messages=messages,
        stream=True,
        extra_headers={"X-User-Id": user},
        extra_body={"gateway": {"events": True}},
    )
    text = ""
    report = {}
    for chunk in stream:
        for choice in chunk.choices:
            text += choice.delta.content or ""
            print(choice.delta.content or "", end="", flush=True)
        news = getattr(chunk, "gateway", {})
        if news.get("event") == "approval_required":
            decide(news["approval"])
        elif "stop_reason" in news:
            report = news
    print()
    return text, report


def decide(approval: dict[str, Any]) -> None:
    """You are the shop's manager."""
    call = f"{approval['tool_name']} {json.dumps(approval['arguments'])}"
    verdict = input(f"\nApprove {call} for {approval['user']}? [y/N] ")
    gateway.post(f"/api/approvals/{approval['id']}", json={"approve": verdict.lower() == "y"}).raise_for_status()


def wait_for_the_shop() -> None:
    """The gateway has the shop's tools once both have started."""
    for _ in range(60):
        try:
            if "shop__listOrders" in [tool["name"] for tool in gateway.get("/api/tools").json()["tools"]]:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.5)
    sys.exit(f"No gateway with the shop's tools answers at {GATEWAY}. Start shop.py and `toolway serve` first.")


if __name__ == "__main__":
    wait_for_the_shop()
    for user, token in TOKENS.items():
        gateway.put(f"/api/users/{user}/credentials/shop", json={"value": token}).raise_for_status()
    try:
        ask("ann", "Draw a chart of what I spent each month.")
        ask("bo", "What is in order A1?")
        ask("ann", "The kettle of order A1 leaks. Please refund it, and tell me at ann@example.com.")
        ask("bo", "The espresso machine of order B1 is broken. Please refund it.")
    except openai.APIError as error:
        sys.exit(error.message)
