import OpenAI from "openai";

const client = new OpenAI();
const request = { model: "gpt-5-mini", messages: [{ role: "user", content: "Hello." }] };
console.log(String((await client.chat.completions.create(request)).usage.prompt_tokens));
for await (const chunk of await client.chat.completions.create({ ...request, stream: true })) {
  console.log(String(chunk.usage.prompt_tokens));
}
console.log(String((await client.responses.create({ model: "gpt-5-mini", input: "Hello." })).usage.input_tokens));
