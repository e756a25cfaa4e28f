# Alerts on the gauges that --metrics writes. Add this file to rule_files in prometheus.yml.
groups:
  - name: dshift
    rules:
      - alert: DshiftBatchBroken
        expr: dshift_batch_status{status="broken"} == 1
        labels: {severity: critical}
        annotations:
          summary: "The last batch of {{ $labels.name }} is broken. Its log names the columns."

      # With a history, dshift's own sequential test decides. Without one, all of the last batch's measured interval
      # must be over five points above what was expected, so a few labels cannot fire it.
      - alert: DshiftAccuracyDropped
        expr: >-
          dshift_measured_accuracy_dropped == 1
          or (dshift_measured_error_low_ratio > dshift_measured_usual_error_ratio + 0.05
          unless dshift_measured_accuracy_dropped)
        labels: {severity: warning}
        annotations:
          summary: "Late labels show that the error of {{ $labels.name }} is over five points above its baseline."

      # The same for your own model, if the run was selected with --scores.
      - alert: DshiftMonitoredAccuracyDropped
        expr: >-
          dshift_measured_monitored_accuracy_dropped == 1
          or (dshift_measured_monitored_error_low_ratio > dshift_measured_monitored_usual_error_ratio + 0.05
          unless dshift_measured_monitored_accuracy_dropped)
        labels: {severity: warning}
        annotations:
          summary: "Late labels show that the model which {{ $labels.name }} monitors is over five points worse than its baseline."

      # For a nightly job. It also fires for one that runs, and fails.
      - alert: DshiftJobDidNotRun
        expr: time() - dshift_last_success_timestamp_seconds > 26 * 3600
        labels: {severity: critical}
        annotations:
          summary: "dshift {{ $labels.command }} of {{ $labels.name }} has not succeeded for 26 hours."

      - alert: DshiftMetricsMissing
        expr: absent(dshift_last_success_timestamp_seconds)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No dshift job has reported. Check the node exporter's textfile folder."
