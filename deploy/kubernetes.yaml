# Build the Dockerfile, push the image and name it below. Then:
#   kubectl -n monitoring create secret generic taillens --from-literal=full=$(openssl rand -hex 24) \
#     --from-literal=read=$(openssl rand -hex 24) --from-literal=send=$(openssl rand -hex 24)
#   kubectl -n monitoring apply -f deploy/kubernetes.yaml
#   kubectl -n monitoring port-forward service/taillens 8501
# Engines send to taillens.monitoring.svc:4317, with the `send` token.
apiVersion: v1
kind: ConfigMap
metadata:
  name: taillens
data:
  # Read at the start: after a change here or in the Secret, restart the pod.
  taillens.toml: |
    slo = "ttft=200ms,tpot=50ms"

    [retention]
    max_gib = 10  # beyond it the oldest rows are deleted; without it, a full volume refuses spans

    [server]
    host = "0.0.0.0"
    # In another namespace, change these. Probes and scrapes use the pod's address, which is always allowed.
    allowed_hosts = [
      "taillens", "taillens.monitoring", "taillens.monitoring.svc", "taillens.monitoring.svc.cluster.local",
    ]
    # public_url = "https://taillens.example.com"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: taillens
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 25Gi # retention.max_gib is 10, and a backup first copies the store beside itself
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: taillens
spec:
  # One process owns the store, so the old pod must end before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {app.kubernetes.io/name: taillens}
  template:
    metadata:
      labels: {app.kubernetes.io/name: taillens}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # to commit the exports under way, and close the store
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: taillens
          image: registry.example.com/taillens:0.2.0
          args: [serve, --config, /etc/taillens/taillens.toml]
          env:
            - name: TAILLENS_TOKEN
              valueFrom: {secretKeyRef: {name: taillens, key: full}}
            - name: TAILLENS_READ_TOKEN
              valueFrom: {secretKeyRef: {name: taillens, key: read}}
            - name: TAILLENS_SEND_TOKEN
              valueFrom: {secretKeyRef: {name: taillens, key: send}}
          ports:
            - {name: dashboard, containerPort: 8501}
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
          # /livez answers once the store is open. With TLS, add `scheme: HTTPS` to each.
          # It also answers on a full disk, so that the pages stay in reach and runs can be deleted.
          startupProbe:
            httpGet: {path: /livez, port: dashboard}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300 # an upgrade may migrate a large store
          readinessProbe:
            httpGet: {path: /livez, port: dashboard}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /livez, port: dashboard}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: settings, mountPath: /etc/taillens, readOnly: true}
      volumes:
        - {name: store, persistentVolumeClaim: {claimName: taillens}}
        - {name: tmp, emptyDir: {}}
        - {name: settings, configMap: {name: taillens}}
---
apiVersion: v1
kind: Service
metadata:
  name: taillens
spec:
  selector: {app.kubernetes.io/name: taillens}
  ports:
    - {name: dashboard, port: 8501, targetPort: dashboard}
    - {name: otlp-grpc, port: 4317, targetPort: otlp-grpc, appProtocol: grpc}
    - {name: otlp-http, port: 4318, targetPort: otlp-http}
