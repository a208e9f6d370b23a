# The test model's task for lm-eval: pass this folder as --include_path.
task: mlaserve_word_problems
metadata: {version: 1.0}
custom_dataset: !function dataset.load
test_split: test
output_type: generate_until
doc_to_text: prompt
doc_to_target: answer
generation_kwargs: {until: ["\n"], max_gen_toks: 32, do_sample: false, temperature: 0.0}
filter_list:
  - name: answer
    filter:
      - {function: regex, regex_pattern: 'The answer is (\d+)\.'}
      - {function: take_first}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
