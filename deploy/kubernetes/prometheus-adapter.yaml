# Values for prometheus-adapter's Helm chart. They offer two gauges to the autoscaler, under names with no colon.
# `seriesQuery` only finds a metric. Its matchers do not reach `metricsQuery`, so `reason` is given there again.
rules:
  custom:
    - seriesQuery: sglang:scheduler_queue_pressure{reason="capacity",namespace!="",pod!=""}
      resources:
        template: <<.Resource>>
      name:
        as: headrace_queue_pressure
      metricsQuery: avg by (<<.GroupBy>>) (avg_over_time(<<.Series>>{reason="capacity",<<.LabelMatchers>>}[1m]))
    - seriesQuery: sglang:utilization{namespace!="",pod!=""}
      resources:
        template: <<.Resource>>
      name:
        as: headrace_utilization
      metricsQuery: avg by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
