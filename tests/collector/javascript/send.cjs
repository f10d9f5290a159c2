const { BasicTracerProvider, BatchSpanProcessor } = require("@opentelemetry/sdk-trace-base");

async function send(protocol, url) {
  const { OTLPTraceExporter } = require(`@opentelemetry/exporter-trace-otlp-${protocol}`);
  const exporter = new OTLPTraceExporter({ url, compression: "gzip" });
  const provider = new BasicTracerProvider({ spanProcessors: [new BatchSpanProcessor(exporter)] });
  const attributes = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": `js-${protocol}`,
    "gen_ai.usage.input_tokens": 42,
  };
  provider.getTracer("test").startSpan("chat", { attributes }).end();
  await provider.forceFlush();
  await provider.shutdown();
}

const [http, grpc] = process.argv.slice(2);
Promise.all([send("http", http), send("proto", http), send("grpc", grpc)]);
