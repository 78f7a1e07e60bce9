# The local pool. Sessions' files are in the store, and each pod's volume is a cache of them.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hermes-tasks-local
spec:
  serviceName: hermes-tasks-local
  selector:
    matchLabels: {app.kubernetes.io/name: hermes-tasks, app.kubernetes.io/component: local}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hermes-tasks, app.kubernetes.io/component: local}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The drain gives running commands the pool's grace_seconds. The rest is for saving and checking the workspaces.
      terminationGracePeriodSeconds: 600
      # Bubblewrap makes namespaces and mounts a /proc. For that the pod needs a user namespace, no seccomp or AppArmor
      # profile, and an unmasked /proc. A user namespace needs Linux 6.3, containerd 2.0 or CRI-O 1.25, runc 1.2 or
      # crun 1.9, and volumes whose file systems support id-mapped mounts.
      hostUsers: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: Unconfined}
        appArmorProfile: {type: Unconfined}
      containers:
        - name: worker
          image: hermes-tasks
          args: [worker, --pool, /etc/hermes-tasks/local.yaml, --config, /etc/hermes-tasks/profiles.yaml]
          env:
            - name: HERMES_TASKS_BROKER_URL
              valueFrom: {secretKeyRef: {name: hermes-tasks, key: worker-url}}
            - {name: HERMES_TASKS_MONITOR, value: "0.0.0.0:9464"}
            - {name: HERMES_TASKS_LOG_FORMAT, value: json}
          envFrom:
            - secretRef: {name: hermes-tasks-store}   # HERMES_TASKS_STORE, and its AWS_* variables
          ports:
            - {name: monitor, containerPort: 9464}
          lifecycle:
            preStop:
              exec:
                # A hook's own output is not logged.
                command: [sh, -c, 'exec hermes-tasks drain "$HOSTNAME" > /proc/1/fd/1 2>&1']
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
          # The pod's sessions share this container. On cgroup v2 one out-of-memory kill ends the worker and all of
          # them, unless the kubelet has singleProcessOOMKill.
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            procMount: Unmasked
          volumeMounts:
            - {name: config, mountPath: /etc/hermes-tasks, readOnly: true}
            - {name: broker-ca, mountPath: /etc/broker-ca, readOnly: true}
            - {name: state, mountPath: /var/lib/hermes-tasks}
      volumes:
        - {name: config, configMap: {name: hermes-tasks}}
        - {name: broker-ca, configMap: {name: hermes-tasks-broker-ca, optional: true}}
  # Kubernetes removes a pod even if its drain fails. Its volume then has files that the store lacks.
  persistentVolumeClaimRetentionPolicy: {whenScaled: Retain, whenDeleted: Retain}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hermes-tasks-local
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: hermes-tasks, app.kubernetes.io/component: local}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: hermes-tasks-local
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: hermes-tasks-local}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # Calls pile up in the shared queues only while every worker is full.
    - type: External
      external:
        metric:
          name: hermes_tasks_queue_depth
          selector: {matchLabels: {backend: local}}
        target: {type: Value, value: "8"}
    # So an empty queue does not mean that there are too many. This keeps each at three quarters of its concurrency.
    - type: Pods
      pods:
        metric: {name: hermes_tasks_calls_running}
        target: {type: AverageValue, averageValue: "48"}
  behavior:
    scaleUp:
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
    # Removing a pod ends its sessions' background processes, so a short lull must not cause that.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
