plugins:
  - source: shop.py
    settings: {largest_refund: 100}

agents:
  support:
    tools: [find_order, refund]
    system_prompt: You look after a shop's customers. Look an order up before you refund it.
