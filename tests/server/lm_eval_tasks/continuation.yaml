include: _common.yaml
task: continuation
output_type: generate_until
doc_to_target: " {{choices[label]}}"
generation_kwargs: {until: [",", ".", "\n"], max_gen_toks: 12, do_sample: false}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
