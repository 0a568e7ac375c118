// The form that erases data by id.

import { renderPanel } from "../../components/elements.js";
import {
  confirmAgentErasure,
  confirmAllMemoriesErasure,
  confirmConversationErasure,
  confirmFactErasure,
  confirmUserErasure,
} from "../../components/erasure-dialogs.js";
import {
  Form,
  getEventValue,
  renderField,
  renderInput,
  renderSelect,
  renderSubmitButton,
} from "../../components/forms.js";
import { defineComponent, tags } from "../../lib/view.js";

const { p } = tags;

/**
 * A scope with an `idLabel` needs a second id.
 * @type {{ label: string, idLabel?: string, confirmErasure: (userId: string, id: string) => Promise<void> }[]}
 */
const SCOPES = [
  { label: "All user data", confirmErasure: confirmUserErasure },
  {
    label: "One conversation",
    idLabel: "Conversation id",
    confirmErasure: (userId, conversationId) => confirmConversationErasure({ userId, conversationId }),
  },
  { label: "One agent's data", idLabel: "Agent id", confirmErasure: confirmAgentErasure },
  { label: "One fact", idLabel: "Fact key", confirmErasure: confirmFactErasure },
  { label: "All memories", confirmErasure: confirmAllMemoriesErasure },
];

export const ErasurePanel = defineComponent((/** @type {{ userId: string }} */ props) => {
  let scope = SCOPES[0];

  /** @param {Event} event */
  function changeScope(event) {
    scope = SCOPES[Number(getEventValue(event))];
  }

  return () =>
    renderPanel(
      "Erase",
      null,
      p(
        { class: "muted" },
        "The data is excluded from reads immediately. A worker then deletes it and all derived data.",
      ),
      Form({
        onSubmit: (readField) => scope?.confirmErasure(readField("user"), readField("id")),
        content: [
          renderField("User id", renderInput({ name: "user", required: true, value: props.userId })),
          renderField(
            "Scope",
            renderSelect(Object.fromEntries(SCOPES.map(({ label }, index) => [label, index])), {
              onchange: changeScope,
            }),
          ),
          scope?.idLabel && renderField(scope.idLabel, renderInput({ key: scope.idLabel, name: "id", required: true })),
          renderSubmitButton("Erase…", { class: "danger" }),
        ],
      }),
    );
});
