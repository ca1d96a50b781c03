// All that the chat says itself. A page may change any of it, as for another language.

export const words = {
  heading: "Chat",
  greeting: "Hello! How can I help?",
  placeholder: "Write a message…",
  conversation: "Conversation",
  message: "Message",
  you: "You:",
  assistant: "Assistant:",
  typing: "The assistant is writing",
  send: "Send",
  stop: "Stop",
  attach: "Attach",
  remove: (name) => `Remove ${name}`,
  drop: "Drop files to attach them",
  copy: "Copy",
  copyCode: "Copy code",
  copied: "Copied",
  retry: "Retry",
  earlier: "Show earlier messages",
  latest: "Go to the latest",
  sources: "Sources",
  source: (number) => `Source ${number}`,
  page: (number) => `page ${number}`,
  reasoning: "Reasoning",
  cached: "cached",
  tokens: (input, output) => `${input} input and ${output} output tokens`,

  // A step
  running: "running",
  waiting: "waiting",
  done: "done",
  failed: "did not work",
  refused: "declined",
  not_run: "not done",
  unknown: "interrupted, and may have gone through",

  // A wait
  confirmation: "Please confirm",
  approval: "Needs approval",
  input: "A question for you",
  sign_in: "Please sign in",
  confirm: "Confirm",
  decline: "Decline",
  approve: "Approve",
  refuse: "Refuse",
  submit: "Submit",
  reason: "Reason",
  reasonHint: "If you refuse, tell the model why",
  signIn: (server) => `Sign in to ${server}`,
  open: (host) => `Open ${host}`,
  asks: (server) => `${server} asks:`,
  awaitsApprover: "Someone on our team has to approve this. You can leave this page and come back.",
  awaitsAnotherApprover: "It waits for another approver: nobody approves their own call.",
  awaitsUser: "It waits for the person who sent the message.",
  untrusted: (tool) => `The conversation holds untrusted text from ${tool}, which may have asked for this.`,
  answerFirst: "Please answer the question above first, with its buttons.",
  tooLate: "This has already been answered, or has expired.",

  // How a turn ended
  stopped: "Stopped.",
  empty: "The answer was empty.",
  cutShort: "This answer was cut short.",
  hurried: "The assistant ran out of steps, so this answer may be incomplete.",
  noAnswer: "Sorry, the assistant could not answer just now.",
  halfDone: "Sorry, the assistant could not finish its answer. The steps that are ticked above did go through.",

  // Trouble
  reconnecting: "Connection lost. Reconnecting…",
  sending: "Not sent yet. Still trying…",
  unreachable: "There is no connection just now. Please try again.",
  busy: "Too many messages just now. Please wait a moment, and try again.",
  spent: "This chat has reached its limit.",
  tooLong: "That message is too large. Try a shorter one, or smaller files.",
  tooLarge: (name, most) => `${name} is too large. A message can carry ${most} of files.`,
  unreadable: (name) => `${name} cannot be read. Please attach it again.`,
  wentWrong: "Sorry, that did not go through. Please try again.",
  ended: "This chat has ended.",
  newChat: "Start a new chat",
  renewed: "Your earlier chat has ended, so this is a new one.",
};

export function sizeOf(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 3);
  return `${Number((bytes / 1000 ** power).toFixed(1))} ${["B", "kB", "MB", "GB"][power]}`;
}

/** A failed request, for a customer. An operator also gets the gateway's own message. */
export function explain(error, isForOperator) {
  if (error.status && isForOperator) return error.message;
  if (error.status === 429) return error.isFinal ? words.spent : words.busy;
  if (error.status === 413) return words.tooLong;
  return error.status ? words.wentWrong : words.unreachable;
}
