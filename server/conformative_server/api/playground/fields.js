// Messages beside the form's fields. The markup holds each field's limits.

export function complain(field, message) {
  document.getElementById(`${field.id}-problem`).textContent = message;
  field.ariaInvalid = Boolean(message);
}

// Says what is wrong with each field, clears what no longer is, and returns the first wrong one.
export function check(form) {
  const fields = [...form.querySelectorAll("input, textarea")];
  for (const field of fields) complain(field, field.validity.valid ? "" : rule(field));
  return fields.find((field) => !field.validity.valid);
}

function rule({ dataset, step, min, max }) {
  const kind = step === "any" ? "a number" : "a whole number";
  return dataset.rule ?? `Enter ${kind} from ${min} ${max ? `to ${max}` : "up"}.`;
}
