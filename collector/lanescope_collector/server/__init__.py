"""The running collector, which receives OTLP over HTTP and gRPC, commits spans, and maintains the store."""
