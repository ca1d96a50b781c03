"""Two tools for a shop, and the rules that hold whatever the model does."""

from dataclasses import dataclass

from gateway import Plugin, ToolCall, ToolError, ToolResult, tool

ORDERS = {
    "A1": {"item": "Kettle", "price": 35, "email": "ann@example.com"},
    "B2": {"item": "Espresso machine", "price": 450, "email": "bo@example.com"},
}


@tool(cache=True)
def find_order(order: str) -> dict[str, object]:
    """Look up an order.

    Args:
        order: Its number, such as A1.
    """
    if order not in ORDERS:
        raise ToolError(f"There is no order {order}. Ask the customer to check the number.")
    return ORDERS[order]


@tool(approval=True)
def refund(order: str, amount: float) -> str:
    """Pay back some or all of an order's price."""
    return f"Refunded {amount:.2f} for the {find_order(order)['item']}."


class ShopRules(Plugin):
    @dataclass
    class Settings:
        largest_refund: float

    settings: Settings

    def before_call(self, call: ToolCall) -> None:
        if call.name == "refund" and not 0 < float(call.arguments["amount"]) <= self.settings.largest_refund:
            raise ToolError(f"You may refund up to {self.settings.largest_refund:g}. Offer to call a manager.")

    def after_call(self, call: ToolCall, result: ToolResult) -> ToolResult:
        if call.name == "find_order" and result.success:
            return ToolResult(data=result.data | {"email": "(hidden)"})
        return result
