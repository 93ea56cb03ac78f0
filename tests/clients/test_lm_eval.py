"""lm-evaluation-harness scores the server as it scores transformers in float32."""

import json
import subprocess

import pytest
import yaml

pytestmark = [pytest.mark.clients, pytest.mark.timeout(900)]

CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi",
    "Canada": "Ottawa", "Australia": "Canberra", "Mongolia": "Ulaanbaatar", "Eritrea": "Asmara",
}  # fmt: skip
QUESTION = "Question: What is the capital of {{country}}?\nAnswer:"
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": QUESTION,
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "answer": {
        "output_type": "generate_until",
        "doc_to_text": QUESTION,
        "doc_to_target": " {{capital}}",
        "num_fewshot": 2,
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "The capital of {{country}} is {{capital}}, and its government sits there.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def write_tasks(folder):
    cities = list(CAPITALS.values())
    rows = [
        {"country": country, "capital": capital, "choices": [cities[i - 1], cities[i - 2], capital], "label": 2}
        for i, (country, capital) in enumerate(CAPITALS.items())
    ]
    data = folder / "capitals.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **source, **task}))


def test_scores_match_the_transformers_backend(smol, smollm, program, offline_env, tmp_path):
    def evaluate(backend, arguments):
        out = tmp_path / backend
        command = [program("lm_eval"), "run", "--model", backend, "--model_args", arguments, "--batch_size", "4"]
        command += ["--tasks", ",".join(TASKS), "--include_path", tmp_path, "--output_path", out, "--log_samples"]
        env = offline_env | {"HF_DATASETS_CACHE": str(tmp_path / "datasets")}
        subprocess.run([*command, "--device", "cpu"], env=env, check=True)
        results = json.loads(next(out.rglob("results_*.json")).read_text())["results"]
        scores = {
            (name, metric["metric"]): results[name][f"{metric['metric']},none"]
            for name, task in TASKS.items()
            for metric in task["metric_list"]
        }
        answers = next(out.rglob("samples_answer_*.jsonl")).read_text().splitlines()
        return scores, [json.loads(line)["filtered_resps"] for line in answers]

    write_tasks(tmp_path)
    ours, our_answers = evaluate(
        "local-completions", f"model=smol,tokenizer={smollm},base_url={smol.url}/v1/completions"
    )
    theirs, their_answers = evaluate("hf", f"pretrained={smollm},dtype=float32")
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert our_answers == their_answers
    assert theirs["choose", "acc"] > 0.5 and theirs["answer", "exact_match"] > 0
