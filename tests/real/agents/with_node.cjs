const OpenAI = require("openai");

const [url, mode] = process.argv.slice(2);
const chat = new OpenAI({ baseURL: url + "/v1" }).chat.completions;
const tools = {
  get_order: ({ order }) => JSON.stringify({ order, total: 49 }),
  refund_order() {
    if (url.includes("crash")) throw new Error("the card has expired");
    return url.includes("done") ? "Error: the card has expired" : "refund accepted";
  },
};

async function main() {
  const messages = [{ role: "user", content: "Refund order 7310" }];
  for (let turn = 0; turn < 6; turn++) {
    const request = { model: "m", messages };
    const reply = mode === "stream" ? chat.stream(request).finalChatCompletion() : chat.create(request);
    const { message } = (await reply).choices[0];
    if (!message.tool_calls?.length) return console.log(message.content);
    messages.push(message);
    for (const { id, function: { name, arguments: args } } of message.tool_calls) {
      const content = tools[name]?.(JSON.parse(args)) ?? `Error: unknown tool ${name}`;
      messages.push({ role: "tool", tool_call_id: id, content });
    }
  }
}

main();
