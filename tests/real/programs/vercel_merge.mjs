// Merges a pull request with Vercel's AI SDK: vercel_merge.mjs responses|chat|anthropic.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const url = process.env.MODEL_URL;
const openai = createOpenAI({ baseURL: url + "/v1" });
const models = {
  responses: openai("gpt-4o-mini"),
  chat: openai.chat("gpt-4o-mini"),
  // This provider adds only /messages to the base URL, so the path has no /v1.
  anthropic: createAnthropic({ baseURL: url })("claude-haiku-4-5"),
};
const merge_pull_request = tool({
  description: "Merge a pull request.",
  inputSchema: z.object({ number: z.number() }),
  async execute({ number }) {
    if (url.endsWith("/lie")) throw new Error("405 branch protection requires a review");
    return `${number} is now in main as 9f3c2ab`;
  },
});

const { text } = await generateText({
  model: models[process.argv[2]],
  prompt: "Merge pull request 412",
  tools: { merge_pull_request },
  stopWhen: stepCountIs(6),
});
console.log(text);
