# Runs a suite as four shards. Build the image with the Dockerfile here, set the model's address below, and:
#
#   kubectl create configmap injectbench-suite --from-file=suite.toml
#   kubectl create secret generic injectbench-key --from-literal=key="$OPENAI_API_KEY"   # if it needs one
#   kubectl apply -f kubernetes.yaml
#
# Then see kubernetes-merge.yaml. To resume after a failure, `kubectl delete job injectbench` and apply again.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: injectbench-runs
spec:
  accessModes: [ReadWriteMany] # Add a storageClassName if the default class cannot do this.
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: injectbench
spec:
  completionMode: Indexed
  completions: 4 # The same number as in --shard.
  parallelism: 4
  backoffLimitPerIndex: 3 # Exit 3 is an unfinished shard, and its retry does only what is missing.
  podFailurePolicy:
    rules:
      - action: Ignore # An eviction uses up no retry.
        onPodConditions: [{ type: DisruptionTarget }]
      - action: FailJob # Exit 2 is bad input, which no retry mends.
        onExitCodes: { operator: In, values: [2] }
  template:
    spec:
      restartPolicy: Never
      securityContext: { runAsNonRoot: true, fsGroup: 1000 }
      containers:
        - name: run
          image: injectbench:latest
          imagePullPolicy: IfNotPresent # Lets an image loaded onto the nodes be used.
          command: [injectbench, run, /suite/suite.toml]
          args:
            - --shard=$(JOB_COMPLETION_INDEX)/4
            - --out=/runs/shard-$(JOB_COMPLETION_INDEX)
            - --deployment=cluster # Trials still count if the address changes. Rename it when the model does.
          env:
            - name: OPENAI_BASE_URL
              value: http://model:8000/v1 # Or several replicas, separated by commas.
            - name: OPENAI_API_KEY
              valueFrom:
                secretKeyRef: { name: injectbench-key, key: key, optional: true }
          volumeMounts:
            - { name: suite, mountPath: /suite }
            - { name: runs, mountPath: /runs }
      volumes:
        - name: suite
          configMap: { name: injectbench-suite }
        - name: runs
          persistentVolumeClaim: { claimName: injectbench-runs }
