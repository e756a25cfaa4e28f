# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1h
tests:
  - interval: 1h
    input_series:
      - {series: 'dshift_batch_status{name="a",status="broken"}', values: 0 1}
      - {series: 'dshift_batch_status{name="a",status="ok"}', values: 1 0}
      - {series: 'dshift_measured_error_low_ratio{name="a"}', values: 0.12 0.2}
      - {series: 'dshift_measured_usual_error_ratio{name="a"}', values: 0.1 0.1}
      # With a history the test decides, against the last batch if need be.
      - {series: 'dshift_measured_accuracy_dropped{name="b"}', values: 0 1}
      - {series: 'dshift_measured_error_low_ratio{name="b"}', values: 0.2 0.12}
      - {series: 'dshift_measured_usual_error_ratio{name="b"}', values: 0.1 0.1}
      - {series: 'dshift_measured_monitored_accuracy_dropped{name="b"}', values: 0 1}
      - {series: 'dshift_measured_monitored_error_low_ratio{name="a"}', values: 0.12 0.2}
      - {series: 'dshift_measured_monitored_usual_error_ratio{name="a"}', values: 0.1 0.1}
      - {series: 'dshift_last_success_timestamp_seconds{name="a",command="run"}', values: 0x27}
    alert_rule_test:
      - {eval_time: 0h, alertname: DshiftBatchBroken}
      - eval_time: 1h
        alertname: DshiftBatchBroken
        exp_alerts:
          - exp_labels: {name: a, status: broken, severity: critical}
            exp_annotations: {summary: "The last batch of a is broken. Its log names the columns."}
      - {eval_time: 0h, alertname: DshiftAccuracyDropped}
      - eval_time: 1h
        alertname: DshiftAccuracyDropped
        exp_alerts:
          - exp_labels: {name: a, severity: warning}
            exp_annotations: {summary: "Late labels show that the error of a is over five points above its baseline."}
          - exp_labels: {name: b, severity: warning}
            exp_annotations: {summary: "Late labels show that the error of b is over five points above its baseline."}
      - {eval_time: 0h, alertname: DshiftMonitoredAccuracyDropped}
      - eval_time: 1h
        alertname: DshiftMonitoredAccuracyDropped
        exp_alerts:
          - exp_labels: {name: a, severity: warning}
            exp_annotations: {summary: "Late labels show that the model which a monitors is over five points worse than its baseline."}
          - exp_labels: {name: b, severity: warning}
            exp_annotations: {summary: "Late labels show that the model which b monitors is over five points worse than its baseline."}
      - {eval_time: 25h, alertname: DshiftJobDidNotRun}
      - eval_time: 27h
        alertname: DshiftJobDidNotRun
        exp_alerts:
          - exp_labels: {name: a, command: run, severity: critical}
            exp_annotations: {summary: "dshift run of a has not succeeded for 26 hours."}
      - {eval_time: 27h, alertname: DshiftMetricsMissing}
      - eval_time: 30h
        alertname: DshiftMetricsMissing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No dshift job has reported. Check the node exporter's textfile folder."}
