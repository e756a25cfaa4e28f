#!/bin/sh
# A DaskJob has no schedule, and applying a finished one does nothing. So each night's pod makes a
# new one and waits for its end, which is what lets `concurrencyPolicy: Forbid` keep nights apart.
set -eu
manifest="$(dirname "$0")/daskjob.yaml"
kubectl delete --ignore-not-found --cascade="${CASCADE:-foreground}" -f "$manifest"
# At the deadline, or when the night is cancelled, this pod is stopped. Its cluster must not outlive it.
trap 'kubectl delete --ignore-not-found --wait=false -f "$manifest"; exit 1' TERM INT
kubectl create -f "$manifest"
while :; do
    case "$(kubectl get -f "$manifest" -o 'jsonpath={.status.jobStatus}')" in
        Successful) exit 0 ;;
        Failed)
            kubectl logs dshift-runner --tail=20 || true
            # dshift's own status, by which the CronJob knows what is worth retrying.
            status=$(kubectl get pod dshift-runner -o 'jsonpath={.status.containerStatuses[0].state.terminated.exitCode}' || true)
            case "$status" in 2 | 3) exit "$status" ;; *) exit 1 ;; esac ;;
    esac
    sleep "${POLL_SECONDS:-15}" &  # a signal does not interrupt a foreground sleep
    wait $!
done
