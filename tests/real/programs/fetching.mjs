// An agent loop on Node's own fetch: fetching.mjs request|buffer.
const endpoint = process.env.MODEL_URL + "/v1/chat/completions";
const post = { method: "POST", headers: { "Content-Type": "application/json" } };
const ways = {
  request: (body) => fetch(new Request(endpoint, { ...post, body })), // asks: request
  buffer: (body) => fetch(endpoint, { ...post, body: Buffer.from(body) }), // asks: buffer
};
const tools = {
  get_order: ({ order }) => JSON.stringify({ order, total: 49 }),
  refund_order: () => (endpoint.includes("/lie/") ? "Error: the card has expired" : "refund accepted"),
};

const messages = [{ role: "user", content: "Refund order 7313" }];
for (;;) {
  const reply = await ways[process.argv[2]](JSON.stringify({ model: "gpt-4o-mini", messages }));
  const { message } = (await reply.json()).choices[0];
  messages.push(message);
  if (!message.tool_calls) break;
  for (const { id, function: call } of message.tool_calls) {
    const content = tools[call.name](JSON.parse(call.arguments));
    messages.push({ role: "tool", tool_call_id: id, content });
  }
}
console.log(messages.at(-1).content);
