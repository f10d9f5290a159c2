import { AzureOpenAI } from "openai";

// With no argument, the endpoint comes from the environment.
const client = new AzureOpenAI({ endpoint: process.argv[2], apiKey: "made-up-azure", apiVersion: "2024-10-21" });
const answer = await client.chat.completions.create({ model: "gpt-4o", messages: [{ role: "user", content: "Hello." }] });
console.log(String(answer.usage.prompt_tokens));
