dataset_path: json
dataset_kwargs: {data_files: {test: facts.jsonl}}
test_split: test
doc_to_text: "{{text}}"
