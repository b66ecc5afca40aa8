# Joins the shards of kubernetes.yaml into /runs/all. One Job cannot wait for another, so wait first:
#
#   kubectl wait --for=condition=complete --timeout=24h job/injectbench
#   kubectl replace --force -f kubernetes-merge.yaml   # also when an earlier merge is there
#   kubectl logs -f job/injectbench-merge              # the table, once the pod has started
#
# That wait does not end if the Job fails. Merge all the same, to see which shards are unfinished.
apiVersion: batch/v1
kind: Job
metadata:
  name: injectbench-merge
spec:
  backoffLimit: 0 # Merging again cannot finish a shard.
  template:
    spec:
      restartPolicy: Never
      securityContext: { runAsNonRoot: true, fsGroup: 1000 }
      containers:
        - name: merge
          image: injectbench:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, exec injectbench merge /runs/shard-* --out /runs/all] # The shell expands the *.
          volumeMounts:
            - { name: runs, mountPath: /runs }
      volumes:
        - name: runs
          persistentVolumeClaim: { claimName: injectbench-runs }
