# Counts the words of some texts, in three stages: raftctl apply -f pipeline.yaml --wait
#
# The stages share files through the folder WORK, which every node must be able to access. Put the texts in WORK/texts.
# Afterwards, `raftctl job fetch report out` downloads the result to out/0/top.txt.
- name: split
  command: [python3, words.py, split]
  files: [words.py]
  env: &settings
    WORK: /srv/words
    PARTS: &parts 12

- name: count
  after: [split]
  command: [python3, words.py, count]
  files: [words.py]
  env: *settings
  completions: *parts
  retries: 2
  timeout: 10m

- name: report
  after: [count]
  command: [python3, words.py, report]
  files: [words.py]
  env: {<<: *settings, TOP: 20}
  outputs: [top.txt]
