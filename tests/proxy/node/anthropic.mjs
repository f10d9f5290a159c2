import { anthropic } from "@ai-sdk/anthropic";
import Anthropic from "@anthropic-ai/sdk";
import { generateText } from "ai";

const model = "claude-sonnet-4-5";
const vercel = await generateText({ model: anthropic(model), prompt: "Hello." });
console.log(String(vercel.usage.inputTokens));
const own = await new Anthropic().messages.create({ model, max_tokens: 9, messages: [{ role: "user", content: "Hi." }] });
console.log(String(own.usage.input_tokens));
