# An Indexed Job over a ReadWriteMany volume that holds job.yaml. NOT RUN on a cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: ortq
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 2 # a retried pod resumes
  podFailurePolicy:
    rules:
      - action: FailIndex # a bad file or a missed gate would only happen again
        onExitCodes: {operator: In, values: [2, 3]}
  template:
    spec:
      restartPolicy: Never
      securityContext: {fsGroup: 1000} # the image's user writes to the volume
      containers:
        - name: ortq
          image: ortq # from scripts/Dockerfile
          command: [ortq, run, /shared/job.yaml, --output, /shared/results, --threads, "2"]
          env:
            - {name: ORTQ_SHARDS, value: "4"} # the same as `completions`
            - {name: ORTQ_CACHE, value: /shared/cache}
            - {name: HF_HOME, value: /shared/hub}
          resources:
            requests: {cpu: 2, memory: 4Gi}
          volumeMounts:
            - {name: shared, mountPath: /shared}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: ortq}
