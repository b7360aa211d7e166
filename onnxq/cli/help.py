"""`--help` in groups, with the common options first."""

import click

COMMON = "Common options"
GROUPS = {
    "Samples": "--max-samples --batch-size --state --dim",
    "Images and audio": "--preprocessor --preprocess --size --mean --std --bgr",
    "Text": "--tokenizer --column --max-tokens",
    "Judging the result": "--task --metric --judge-output --eval-data --labels --output-mask",
    "Limits to keep": "--min-verdict --min-score --min-metric --min-sqnr --min-agreement --max-drop",
    "What is quantized": "--exclude --include --exclude-op --quantize-tensor --max-float --remainder --tune",
    "How scales are chosen": (
        "--method --percentile --kl-variant --global-scale --refine --static-scales --weight-scale --per-tensor-weights"
    ),
    "Saved statistics and scales": "--stats --scales --refresh-weight-scales --all-tensors",
    "The form of the model": (
        "--block-size --weights --asymmetric --full-range-weights --prefer --max-batch --weight-bits --activation-bits"
    ),
    "Where it runs": "--runtime --provider --op-library --scheduler",
}
"""The flags under each heading. An option that is in none of them is a common one."""

_HEADING_OF = {flag: heading for heading, flags in GROUPS.items() for flag in flags.split()}


class GroupedCommand(click.Command):
    """A command with too many options for one list."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {heading: [] for heading in (COMMON, *GROUPS)}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if isinstance(parameter, click.Option) and row is not None:
                heading = _HEADING_OF.get(parameter.opts[0], COMMON)
                rows[heading].append(row)
        for heading, options in rows.items():
            if options:
                with formatter.section(heading):
                    formatter.write_dl(options)
