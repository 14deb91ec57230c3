# One confined task per pod, in a namespace that enforces the restricted pod security standard.
# Push the image of the Containerfile beside this file to your registry, and name it below.
apiVersion: v1
kind: Namespace
metadata:
  name: capwrap
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: batch/v1
kind: Job
metadata:
  name: wordcount
  namespace: capwrap
spec:
  completions: 4
  parallelism: 2
  backoffLimit: 2
  activeDeadlineSeconds: 1800
  # 125 is capwrap's own failure, such as a node with no Landlock. The command's failures are retried.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: { containerName: task, operator: In, values: [125] }
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # Put your `git clone` here. Its credentials then stay out of the task's container.
        - name: checkout
          image: capwrap:0.1.0
          command: [cp, -R, /usr/share/capwrap/wordcount/., /workspace]
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: workspace, mountPath: /workspace }
      containers:
        - name: task
          image: capwrap:0.1.0
          args: [run, --, python3, -m, unittest, discover, tests]
          securityContext: *restricted
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: workspace, mountPath: /workspace }
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: workspace, emptyDir: { sizeLimit: 2Gi } }
        # The ledger, the private home and TMPDIR. To keep ledgers, use a volume that outlives the pod.
        - { name: state, emptyDir: { sizeLimit: 2Gi } }
        - { name: tmp, emptyDir: { sizeLimit: 64Mi } }
