# Grafana fills in PROMETHEUS_URL and LANESCOPE_URL from its environment.
apiVersion: 1
datasources:
  - name: Prometheus (lanescope)
    uid: lanescope-prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    jsonData:
      exemplarTraceIdDestinations:
        - name: trace_id
          url: $LANESCOPE_URL/request?id=$${__value.raw}
          urlDisplayLabel: Open in lanescope
