system: 'Answer the question. Reason as much as you need, then end with the final answer in \boxed{}.'
