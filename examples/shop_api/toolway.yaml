openapi:
  shop:
    spec: ${SHOP_URL:-http://127.0.0.1:8100}/openapi.json
    headers: {Authorization: "Bearer {{credential.shop}}"}

plugins: [privacy.py]

tools:
  shop__refundOrder:
    deny: "arguments.body.amount > 1000"
    confirm: true
    approval: "arguments.body.amount > 100"

agents:
  support:
    tools: ["shop__*", data_analysis]
    system_prompt: >
      You look after a shop's customers. Look an order up before you refund it. For a chart, export the orders and
      draw it with data_analysis. The customer is given your charts and files, so write no links.
