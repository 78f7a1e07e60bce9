# The SSH pool. Sessions live on the SSH hosts, so any pod can take one over with its running commands.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hermes-tasks-ssh
spec:
  strategy:
    # The new pod is ready before an old one stops, so the old one hands its commands over at once.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: hermes-tasks, app.kubernetes.io/component: ssh}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hermes-tasks, app.kubernetes.io/component: ssh}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # No workspace is on this pod, so SIGTERM is enough. This is the pool's grace_seconds, and 15 more.
      terminationGracePeriodSeconds: 195
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: hermes-tasks
          args: [worker, --pool, /etc/hermes-tasks/ssh.yaml, --config, /etc/hermes-tasks/profiles.yaml]
          env:
            - name: HERMES_TASKS_BROKER_URL
              valueFrom: {secretKeyRef: {name: hermes-tasks, key: worker-url}}
            - {name: HERMES_TASKS_MONITOR, value: "0.0.0.0:9464"}
            - {name: HERMES_TASKS_LOG_FORMAT, value: json}
          envFrom:
            - secretRef: {name: hermes-tasks-store}   # HERMES_TASKS_STORE, and its AWS_* variables
          ports:
            - {name: monitor, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: monitor}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/hermes-tasks, readOnly: true}
            - {name: broker-ca, mountPath: /etc/broker-ca, readOnly: true}
            - {name: state, mountPath: /var/lib/hermes-tasks}
            - {name: ssh, mountPath: /home/hermes-tasks/.ssh, readOnly: true}
      volumes:
        - {name: config, configMap: {name: hermes-tasks}}
        - {name: broker-ca, configMap: {name: hermes-tasks-broker-ca, optional: true}}
        - {name: state, emptyDir: {}}
        - {name: ssh, secret: {secretName: hermes-tasks-ssh, optional: true}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hermes-tasks-ssh
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: hermes-tasks, app.kubernetes.io/component: ssh}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: hermes-tasks-ssh
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: hermes-tasks-ssh}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # Calls pile up in the shared queues only while every worker is full.
    - type: External
      external:
        metric:
          name: hermes_tasks_queue_depth
          selector: {matchLabels: {backend: ssh}}
        target: {type: Value, value: "8"}
    # So an empty queue does not mean that there are too many. This keeps each at three quarters of its concurrency.
    - type: Pods
      pods:
        metric: {name: hermes_tasks_calls_running}
        target: {type: AverageValue, averageValue: "48"}
  behavior:
    scaleDown:
      policies: [{type: Pods, value: 1, periodSeconds: 240}]
