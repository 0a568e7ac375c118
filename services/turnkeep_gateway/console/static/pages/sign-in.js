// The sign-in form.

import { renderError } from "../components/elements.js";
import { Form, renderField, renderInput, renderSubmitButton } from "../components/forms.js";
import { signIn } from "../lib/api.js";
import { tags } from "../lib/view.js";

const { code, h1, p, section } = tags;

/** @param {string} signOutReason The error that ended the last session, or "". */
export const renderSignInPage = (signOutReason) =>
  section(
    { class: "panel sign-in" },
    h1({}, "Sign in"),
    signOutReason && renderError(signOutReason),
    Form({
      onSubmit: (readField) => signIn(readField("key").trim()),
      content: [
        renderField(
          "Admin key",
          renderInput({
            type: "password",
            name: "key",
            required: true,
            autocomplete: "current-password",
            "data-autofocus": true,
          }),
        ),
        renderSubmitButton("Sign in", { class: "primary" }),
      ],
    }),
    p(
      { class: "muted" },
      [code({}, "turnkeep up"), " prints an admin key, and ", code({}, "turnkeep key create --role admin")],
      " creates another. The key is stored in this tab, and is sent only to this gateway.",
    ),
  );
