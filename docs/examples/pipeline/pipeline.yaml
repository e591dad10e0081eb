# Counts the words of the texts in the folder `texts`, in four stages that share no file system:
#
#   raftctl apply -f pipeline.yaml --wait
#   raftctl job fetch report out && cat out/0/top.txt
- name: fetch
  command: [python3, words.py, fetch]
  files: [words.py, texts]
  env: {SHARDS: &shards 20}
  outputs: [raw]

- name: transform
  completions: *shards
  inputs: [{job: fetch, files: "raw/{slot}.json"}]
  command: [python3, words.py, transform]
  files: [words.py]
  outputs: [counts.json]
  retries: 2
  timeout: 10m

- name: merge
  inputs: [transform]
  command: [python3, words.py, merge]
  files: [words.py]
  outputs: [total.json]

- name: report
  inputs: [merge]
  command: [python3, words.py, report]
  files: [words.py]
  env: {TOP: 20}
  outputs: [top.txt]
