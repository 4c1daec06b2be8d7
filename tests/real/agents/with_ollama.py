import shop
from ollama import Client

client = Client(shop.URL)
messages = [{"role": "user", "content": shop.TASK}]
for _ in range(6):
    reply = client.chat("m", messages, tools=shop.FUNCTIONS, stream=shop.MODE == "stream")
    message = (list(reply)[0] if shop.MODE == "stream" else reply).message  # noqa: RUF015
    if not message.tool_calls:
        print(message.content)
        break
    messages.append(message)
    for call in message.tool_calls:
        result = shop.call(call.function.name, call.function.arguments)
        messages.append({"role": "tool", "tool_name": call.function.name, "content": result})
