import json

import shop
from openai import OpenAI

chat = OpenAI(base_url=shop.URL + "/v1").chat.completions
messages = [{"role": "user", "content": shop.TASK}]
for _ in range(6):
    request = {"model": "m", "messages": messages, "tools": shop.FUNCTIONS}
    if shop.MODE == "stream":
        with chat.stream(**request) as stream:
            message = stream.get_final_completion().choices[0].message
    else:
        message = chat.create(**request).choices[0].message
    if not message.tool_calls:
        print(message.content)
        break
    messages.append(message.model_dump())
    for call in message.tool_calls:
        result = shop.call(call.function.name, json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
