import asyncio

import shop
from anthropic import AsyncAnthropic

TOOLS = [{"name": name, "input_schema": shop.SCHEMA} for name in shop.TOOLS]


async def main():
    api = AsyncAnthropic(base_url=shop.URL).messages
    messages = [{"role": "user", "content": shop.TASK}]
    for _ in range(6):
        request = {"model": "m", "max_tokens": 99, "messages": messages, "tools": TOOLS}
        if shop.MODE == "stream":
            async with api.stream(**request) as stream:
                (block,) = (await stream.get_final_message()).content
        else:
            (block,) = (await api.create(**request)).content
        if block.type == "text":
            print(block.text)
            break
        output = shop.call(block.name, block.input)
        result = {"type": "tool_result", "tool_use_id": block.id, "content": output}
        messages += [
            {"role": "assistant", "content": [block]},
            {"role": "user", "content": [result]},
        ]


asyncio.run(main())
