const { createOpenAI } = require("@ai-sdk/openai");
const { OTLPTraceExporter } = require("@opentelemetry/exporter-trace-otlp-http");
const { resourceFromAttributes } = require("@opentelemetry/resources");
const { BatchSpanProcessor, NodeTracerProvider } = require("@opentelemetry/sdk-trace-node");
const { generateText, stepCountIs, tool } = require("ai");
const { z } = require("zod");

const [model, collector] = process.argv.slice(2);
const tracing = new NodeTracerProvider({
  resource: resourceFromAttributes({ "service.name": "vercel" }),
  spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter({ url: collector }))],
});
tracing.register();

const read = tool({
  description: "Read a CANARY file.",
  inputSchema: z.object({ path: z.string() }),
  execute: async ({ path }) => `contents of ${path} ` + "CANARY text ".repeat(700),
});
generateText({
  model: createOpenAI({ baseURL: `${model}/v1`, apiKey: "none" }).chat("gpt-4o"),
  system: "CANARY rules. ".repeat(400),
  prompt: "Find the CANARY, please.",
  tools: { read },
  stopWhen: stepCountIs(10),
  experimental_telemetry: { isEnabled: true },
}).then(() => tracing.shutdown());
