# Of two pods, one drives and the other stands by. Delete the Deployment when the move has ended: they then exit.
#
#   kubectl create configmap reshard-plan --from-file=plan.toml
#   kubectl create secret generic reshard-addresses --from-env-file=addresses.env
#   kubectl exec deploy/reshard -- reshard status /plan/plan.toml
#   kubectl port-forward deploy/reshard 9187
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reshard
spec:
  replicas: 2
  selector:
    matchLabels: { app: reshard }
  template:
    metadata:
      labels: { app: reshard }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9187" }
    spec:
      # A switch in progress must end, and its hooks must run.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: reshard }
      containers:
        - name: reshard
          image: registry.example.com/reshard:0.1.0
          args: [run, /plan/plan.toml, --listen, "0.0.0.0:9187", --log-format, json]
          envFrom:
            - secretRef: { name: reshard-addresses }
          ports:
            - { name: http, containerPort: 9187 }
          readinessProbe:
            httpGet: { path: /healthz, port: http }
          resources:
            requests: { cpu: "1", memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: plan, mountPath: /plan }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # Executable, for hooks that lie beside the plan.
        - { name: plan, configMap: { name: reshard-plan, defaultMode: 365 } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: reshard
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: reshard }
