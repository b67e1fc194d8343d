include: _common.yaml
task: likelihood
output_type: loglikelihood
doc_to_target: " {{choices[label]}}"
metric_list:
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
  - {metric: acc, aggregation: mean, higher_is_better: true}
