system: 'Answer the question. Reason between <think> and </think>, then give only the final answer between <answer> and </answer>.'
