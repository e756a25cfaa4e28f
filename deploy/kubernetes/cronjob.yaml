# kubectl create configmap dshift-launch --from-file=daskjob.yaml --from-file=launch.sh
# kubectl apply -f cronjob.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dshift-launcher
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dshift-launcher
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskjobs]
    verbs: [create, delete, get, list, watch]
  - apiGroups: [""]
    resources: [pods, pods/log]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dshift-launcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dshift-launcher}
subjects:
  - {kind: ServiceAccount, name: dshift-launcher}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dshift-nightly
spec:
  schedule: "30 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1  # a retry resumes
      podFailurePolicy:  # but bad input (2) and a breached gate (3) are not retried
        rules:
          - {action: FailJob, onExitCodes: {containerName: launch, operator: In, values: [2, 3]}}
      activeDeadlineSeconds: 21600
      template:
        spec:
          serviceAccountName: dshift-launcher
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 1000}
          containers:
            - name: launch
              image: alpine/kubectl:1.34.1  # any image with sh and kubectl
              command: [sh, /launch/launch.sh]
              env: [{name: HOME, value: /tmp}]
              volumeMounts: [{name: launch, mountPath: /launch}]
          volumes:
            - {name: launch, configMap: {name: dshift-launch}}
