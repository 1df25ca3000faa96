"""Sessions that end, limits that are reached, and services of Colab and Kaggle."""

from kit.runtime.hints.hint import Hint

ERRORS = (
    Hint(
        "usage-limit",
        r"Cannot (currently )?connect to (a )?[GT]PU( backend| due to)|due to usage limits in Colab"
        r"|no backends? (with [GT]PU )?available|Failed to assign a backend"
        r"|(out of|run out of|no|zero) compute units",
        "Colab has no accelerator for this account at the moment, because of a usage limit or high demand.",
        "Wait, often for a day or more, or buy compute units. Meanwhile you can debug on a CPU runtime. "
        "Disconnect runtimes that you are not using, because idle time counts too.",
    ),
    Hint(
        "usage-limit",
        r"(weekly|maximum) [GT]PU (quota|session)|exceeded (your )?[GT]PU quota"
        r"|Maximum (batch|interactive) [GT]PU session count",
        "This Kaggle account has used its weekly accelerator hours, or is running as many sessions as it "
        "may.",
        "Stop the sessions that you do not need under View Active Events, or wait for the weekly reset. "
        "Debug with the accelerator set to None.",
    ),
    Hint(
        "too-many-sessions",
        r"too many active sessions|^Too many sessions",
        "Colab limits how many runtimes one account can use at once.",
        "End another runtime under Runtime → Manage sessions.",
    ),
    Hint(
        "disallowed-code",
        r"code that is disallowed|executing code that is (disallowed|not allowed)",
        "Colab's free tier ends sessions that it classifies as a restricted use, such as a web interface or "
        "remote access.",
        "Remove that part of the notebook, or run it on a paid plan or your own machine. The message links "
        "to an appeal form.",
    ),
    Hint(
        "session-ended",
        r"Runtime disconnected|runtime has been disconnected|disconnected due to inactivity"
        r"|exceeded the (max(imum)? )?allowed (execution duration|run ?time)|Notebook Timeout",
        "The platform ended the session, because it was idle, lost its connection or reached a time limit.",
        "Save checkpoints as you train, and continue from the last one: pass "
        "`kit.Checkpoints.named(name)` to "
        "`acc.resume` in PyTorch, or to `runtime.fit` in Keras. A competition's submission must instead "
        "finish within that competition's limit.",
        on={
            "colab": "Keep the folder on Google Drive, because /content is deleted with the session.",
            "kaggle": "Keep the folder in /kaggle/working, and attach that output to the next run.",
        },
    ),
    Hint(
        "submission-format",
        r"Submission Scoring Error|submission file with incorrect format|Submission CSV Not Found"
        r"|Evaluation Exception: Submission must",
        "Kaggle did not find the submission file, or its rows and columns differ from the sample submission.",
        "Write /kaggle/working/submission.csv with the ids and columns of sample_submission.csv, no index "
        "column and no empty values. Do not assume the number of rows, because the hidden test set can "
        "differ.",
    ),
    Hint(
        "submission-failed",
        r"Notebook Threw Exception|Notebook Exceeded Allowed Compute|While rerunning your code",
        "The notebook failed or ran out of memory or disk when Kaggle ran it again on the hidden test set, "
        "which is often much larger.",
        "Run the prediction code on the training set to imitate a large test set. Predict in batches, "
        "handle missing values and new categories, and do not hard-code ids or row counts.",
    ),
    Hint(
        "kaggle-credentials",
        r"Could not find kaggle\.json|Missing (username|key) in configuration|\b401\b.{0,200}kaggle\.com"
        r"|Authentication required to call the Kaggle API|^401 - Unauthorized",
        "The Kaggle client has no valid API credentials.",
        "Create a token in the API section of your Kaggle settings. Save a downloaded kaggle.json as "
        "~/.kaggle/kaggle.json, or set KAGGLE_API_TOKEN for a newer token, which needs a recent `kaggle` "
        "package. Keep the token in {secrets}, not in the code.",
        on={"kaggle": "Inside a Kaggle notebook you can attach the data with Add Input instead."},
    ),
    Hint(
        "kaggle-permission",
        r"\b403\b.{0,200}kaggle\.com|must accept this competition's rules|^403 - Forbidden",
        "Kaggle refused access. Usually the account has not accepted the competition's rules or the model's "
        "licence, or is not signed in.",
        "Open the competition, dataset or model on kaggle.com with the same account, and accept its terms. "
        "Then check the spelling of its name and your API token.",
    ),
    Hint(
        "kaggle-not-found",
        r"\b404\b.{0,200}kaggle\.com",
        "Kaggle has no competition, dataset or file of that name, or it is private.",
        "Copy the name from its address on kaggle.com. A dataset is named `owner/name`.",
    ),
    Hint(
        "kaggle-attach",
        r"New (Models|Datasets) cannot be attached in non-interactive",
        "A saved Kaggle version cannot attach new inputs while it runs.",
        "Attach the model or dataset with Add Input in the editor, and then save the version again.",
    ),
    Hint(
        "secret-missing",
        r"SecretNotFoundError|NotebookAccessError|Requesting secret \S{1,60} timed out"
        r"|No user secrets exist for kernel",
        "The secret does not exist, or this notebook is not allowed to read it.",
        "Add the secret under exactly this name, and switch on its access for this notebook. Colab keeps "
        "secrets in the panel with the key icon, and can read them only while its page is open. Kaggle "
        "keeps them under Add-ons → Secrets.",
    ),
    Hint(
        "colab-only",
        r"No module named '?google\.colab|Mounting drive is unsupported in this environment"
        r"|google\.colab\.drive\.mount is not supported",
        "This code uses `google.colab`, which works only on Colab's own hosted runtimes.",
        "Remove the import and calls such as `drive.mount`, and read the files from an ordinary folder.",
        on={"kaggle": "Attach the files with Add Input, and read them from /kaggle/input."},
    ),
    Hint(
        "colab-locale",
        r"A UTF-8 locale is required",
        "A library changed the process's locale, and Colab refuses to run `!` commands unless the locale is "
        "UTF-8.",
        'Run `import locale; locale.getpreferredencoding = lambda *_: "UTF-8"`, or {restart} and run the '
        "`!` commands first.",
    ),
    Hint(
        "colab-upload",
        r"MessageError: TypeError: (Failed to fetch|NetworkError|Cannot read propert|google\.colab\._files)"
        r"|RangeError: Maximum call stack|Upload widget is only available when",
        "The browser could not transfer data to or from Colab. The file may be too large, or third-party "
        "cookies may be blocked.",
        "Run the cell again in an open tab with third-party cookies allowed. Move large files through "
        "Google Drive instead of `files.upload` or `files.download`.",
    ),
    Hint(
        "no-display",
        r"cv2\.imshow\(\) is disabled|cannot connect to X server|could not connect to display"
        r"|qt\.qpa\.plugin: Could not load the Qt platform plugin|no display name and no \$DISPLAY"
        r"|No available video device|NoSuchDisplayException|GLFWError.{0,60}DISPLAY",
        "The code opens a window, and this machine has no screen.",
        "Show the image in the notebook with `matplotlib.pyplot.imshow`, or save it to a file.",
        on={"colab": "For OpenCV images, `google.colab.patches.cv2_imshow` replaces `cv2.imshow`."},
    ),
    Hint(
        "notebook-arguments",
        r"unrecognized arguments: -(f|-f=)",
        "`argparse` is reading the command line of the notebook's kernel.",
        "Call `parser.parse_args([])`, and put any options into that list.",
    ),
    Hint(
        "notebook-arguments",
        r"Unknown command line flag 'f'",
        "absl is reading the command line of the notebook's kernel.",
        'Parse an empty command line first, with `FLAGS(["program"])`, or run the code as a script.',
    ),
    Hint(
        "no-input",
        r"StdinNotImplementedError|frontend does not support input requests",
        "The code asks for typed input, and a notebook that runs in the background cannot take any.",
        "Pass the value in the code. For a login, read the token from {secrets} and give it to the login "
        "function.",
    ),
    Hint(
        "output-rate",
        r"IOPub (data|message) rate exceeded",
        "The cell prints faster than the notebook server will forward its output.",
        "Print less: show a slice of the data, and log once every few hundred steps.",
    ),
    Hint(
        "widgets-state",
        r"'?state'? key is missing from '?metadata\.widgets",
        "Colab saved the notebook's widget data without the `state` entry that viewers such as GitHub "
        "require.",
        "Remove the widget data with `jq 'del(.metadata.widgets)' IN.ipynb > OUT.ipynb`. The outputs of the "
        "cells are kept.",
    ),
    Hint(
        "wandb-login",
        r"api_key not configured|No API key configured.{0,40}wandb"
        r"|wandb: (ERROR )?(Paste an API key|API key must)",
        "Weights & Biases logging is switched on, and it has no valid API key.",
        'Pass `report_to="none"` to `TrainingArguments`, or set WANDB_MODE=disabled. To keep the logging, '
        "call `wandb.login` with a key from {secrets}.",
    ),
    Hint(
        "runtime-connection",
        r"Unable to connect to the runtime|Could not connect to the runtime"
        r"|Not connected to a runtime",
        "The browser cannot reach Colab's machine.",
        "Reload the page, end old sessions under Runtime → Manage sessions, and try without a VPN or "
        "browser extensions.",
    ),
    Hint(
        "event-loop",
        r"asyncio\.run\(\) cannot be called from a running event loop|This event loop is already running",
        "An event loop is already running, as it always is in a notebook.",
        "Write `await main()` instead of `asyncio.run(main())` or `run_until_complete`.",
    ),
    Hint(
        "cell-magic",
        r"Line magic function %%\w+ not found",
        "A `%%` command works only on the first line of a cell.",
        "Move it to the top of the cell, above any comment.",
    ),
    Hint(
        "pasted-character",
        r"SyntaxError: invalid (non-printable )?character",
        "The code contains a character that only looks like ordinary punctuation or a space. This happens "
        "when code is copied from a web page.",
        "Delete the character that the message points to, and type it again.",
    ),
)
