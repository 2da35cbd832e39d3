# Prometheus alert rules for a fleet. Scrape /metrics of `weightpulse serve` and of each server.
# The limits suit a run that publishes about every minute.
groups:
  - name: weightpulse
    rules:
      - alert: WeightpulseWorkerDead
        expr: weightpulse_worker_dead == 1
        for: 2m
        annotations:
          summary: "{{ $labels.name }} is dead. Restart it, or run `weightpulse forget`."
      - alert: WeightpulseWorkerBehind
        expr: >-
          weightpulse_worker_lag > 3
          unless on (name) (weightpulse_worker_pinned == 1 or on (name) weightpulse_worker_dead == 1)
        for: 5m
        annotations:
          summary: "{{ $labels.name }} is {{ $value }} versions behind."
      - alert: WeightpulseWorkerFailing
        expr: >-
          max by (name) (weightpulse_worker_error) == 1
          unless on (name) weightpulse_worker_dead == 1
        for: 5m
        annotations:
          summary: "{{ $labels.name }} keeps failing. `weightpulse status` shows its error."
      - alert: WeightpulseServerUnready
        expr: weightpulse_worker_ready == 0
        for: 15m
        annotations:
          summary: "{{ $labels.name }} has not proved its weights, and takes no requests."
      - alert: WeightpulsePausesAreLong
        expr: weightpulse_worker_pause_seconds > 5
        for: 15m
        annotations:
          summary: "{{ $labels.name }} stops generating for {{ $value }} s at each update."
      - alert: WeightpulseTrainerSilent
        expr: weightpulse_head_age_seconds > 1800
        annotations:
          summary: No version has been published for half an hour.
