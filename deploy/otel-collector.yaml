# An OpenTelemetry Collector that feeds both Tempo and taillens. Untested: no Collector has been run with it.
# Before version 0.144 the exporter otlp_grpc was named otlp.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317

processors:
  batch:

exporters:
  otlp_grpc/tempo:
    endpoint: tempo.example.com:4317
    tls:
      insecure: true
  otlp_grpc/taillens:
    endpoint: taillens.example.com:4317
    headers:
      authorization: Bearer ${env:TAILLENS_SEND_TOKEN}
    tls:
      insecure: true  # remove once taillens has a certificate

service:
  pipelines:
    traces/tempo:  # any sampling goes here: taillens says most with every request
      receivers: [otlp]
      processors: [batch]
      exporters: [otlp_grpc/tempo]
    traces/taillens:
      receivers: [otlp]
      processors: [batch]
      exporters: [otlp_grpc/taillens]
    metrics/taillens:  # KV usage, queues and GPU memory, as the probe pushes them
      receivers: [otlp]
      processors: [batch]
      exporters: [otlp_grpc/taillens]
