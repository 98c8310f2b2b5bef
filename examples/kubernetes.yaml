# One Paceline process in each pod, with a volume of its own. See docs/deploying.md.
#   kubectl create secret generic paceline --from-literal=api-key=KEY
#   kubectl apply -f examples/kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet # so that a pod's replacement gets its volume, and resumes its batches
metadata:
  name: paceline
spec:
  serviceName: paceline
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: paceline }
  template:
    metadata:
      labels: { app: paceline }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Otherwise the Service's name sets PACELINE_PORT to tcp://..., which is no port.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 35 # 5 s before the signal, then 25 s to finish, and some over
      securityContext: { runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: paceline
          image: paceline:0.1.0 # built from the Dockerfile, and pushed to a registry of yours
          args: [serve, HuggingFaceTB/SmolLM2-360M-Instruct, --log-format, json]
          env:
            - name: PACELINE_API_KEY
              valueFrom:
                secretKeyRef: { name: paceline, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          resources: # threads follow the CPU limit, and the KV cache the memory limit
            requests: { cpu: 4, memory: 4Gi }
            limits: { cpu: 4, memory: 4Gi }
          startupProbe: # ten minutes, for the download
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # /health stays 200 under any load, so this restarts only a stuck server
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # the Service stops sending before the server starts refusing
              exec: { command: [sleep, "5"] }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi } # 10 GiB of files and results, the model and its packed weights
---
apiVersion: v1
kind: Service
metadata:
  name: paceline
spec:
  selector: { app: paceline }
  ports:
    - { port: 80, targetPort: http }
---
# For /v1/files and /v1/batches. A pod knows only its own, and this pod is never scaled away.
apiVersion: v1
kind: Service
metadata:
  name: paceline-batches
spec:
  selector: { statefulset.kubernetes.io/pod-name: paceline-0 }
  ports:
    - { port: 80, targetPort: http }
---
# This needs an adapter that gives Prometheus's series to Kubernetes, such as prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: paceline
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: paceline }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: paceline_requests_open }
        target: { type: AverageValue, averageValue: "8" }
