# An OpenTelemetry Collector that feeds both Tempo and taillens. Untested: no Collector has been run with it.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317

processors:
  batch:

exporters:
  otlp/tempo:
    endpoint: tempo.example.com:4317
    tls:
      insecure: true
  otlp/taillens:
    endpoint: taillens.example.com:4317
    headers:
      authorization: Bearer ${env:TAILLENS_TOKEN}
    tls:
      insecure: true  # remove once taillens has a certificate

service:
  pipelines:
    traces/tempo:  # any sampling goes here, since taillens needs every request
      receivers: [otlp]
      processors: [batch]
      exporters: [otlp/tempo]
    traces/taillens:
      receivers: [otlp]
      processors: [batch]
      exporters: [otlp/taillens]
