import shop
from pydantic_ai import Agent, ModelRetry
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import UsageLimits


def refund_order(order: str) -> str:
    """Refund an order."""
    result = shop.call("refund_order", {"order": order})
    if result.startswith("Error"):
        raise ModelRetry("the card has expired")
    return result


async def drain(_, events):
    async for _ in events:
        pass


model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=shop.URL + "/v1"))
agent = Agent(model, tools=[shop.get_order, refund_order])
options = {"event_stream_handler": drain} if shop.MODE == "stream" else {}
print(agent.run_sync(shop.TASK, usage_limits=UsageLimits(request_limit=6), **options).output)
