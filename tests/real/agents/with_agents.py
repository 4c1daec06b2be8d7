import asyncio

import shop
from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)
options = {} if shop.CATCHES else {"failure_error_function": None}
agent = Agent(
    name="clerk",
    model=OpenAIResponsesModel("m", AsyncOpenAI(base_url=shop.URL + "/v1")),
    tools=[function_tool(tool, **options) for tool in shop.TOOLS.values()],
)


async def main():
    if shop.MODE == "stream":
        result = Runner.run_streamed(agent, shop.TASK, max_turns=6)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, shop.TASK, max_turns=6)
    print(result.final_output)


asyncio.run(main())
