# Builds what a pull request changes, beside production, and keeps one comment with the result.
# It does nothing until the repository has the variables that Terraform's output github_commands sets.
name: dbt

on:
  pull_request:
    types: [opened, synchronize, reopened, closed]

permissions: {}

# Otherwise a slow run for an earlier push could start dbt after a later push's run, or after the clean-up.
concurrency:
  group: dbt-runner-${{ github.event.pull_request.number }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  pull-request:
    if: vars.DBT_CI_PROVIDER != '' && github.event.pull_request.head.repo.id == github.event.repository.id
    runs-on: ubuntu-latest
    timeout-minutes: 120
    permissions:
      contents: read
      id-token: write
      pull-requests: write
    env:
      DOCKERFILE: Dockerfile
      PR: ${{ github.event.pull_request.number }}
      ACTION: ${{ github.event.action }}
      JOB_ENV: ${{ vars.DBT_CI_ENV }}
    steps:
      # A closed pull request's branch may be gone, or may not parse, so the default branch cleans up.
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          ref: ${{ github.event.action == 'closed' && github.event.repository.default_branch || '' }}
          persist-credentials: false

      # Before the sign-in, which leaves a file in the folder that goes into the image.
      - id: image
        name: Build the image
        # The default branch has no Dockerfile if the pull request that adds it was closed unmerged.
        if: github.event.action != 'closed' || hashFiles(env.DOCKERFILE) != ''
        env:
          GIT_TOKEN: ${{ secrets.DBT_CI_GIT_TOKEN }}
        run: |
          secret=()
          if [[ -n $GIT_TOKEN ]]; then
            (umask 077 && printf %s "$GIT_TOKEN" > "$RUNNER_TEMP/git_token")
            secret=(--secret "id=git_token,src=$RUNNER_TEMP/git_token")
          fi
          docker buildx build --progress plain --file "$DOCKERFILE" --build-arg "JOB_ENV=$JOB_ENV" "${secret[@]}" \
            --tag dbt-pull-request --load .

      - id: auth
        if: steps.image.outcome == 'success'
        uses: google-github-actions/auth@7c6bc770dae815cd3e89ee6cdf493a5fab2cc093 # v3.0.0
        with:
          workload_identity_provider: ${{ vars.DBT_CI_PROVIDER }}
          service_account: ${{ vars.DBT_CI_ACCOUNT }}

      # dbt and its packages run in the container, which has no GitHub token to comment with.
      - id: dbt
        name: Check, or clean up
        if: steps.auth.outcome == 'success'
        env:
          CREDENTIALS: ${{ steps.auth.outputs.credentials_file_path }}
          SECRETS: ${{ secrets.DBT_CI_SECRETS }}
        run: |
          # The container has a user of its own.
          install -m 644 "$CREDENTIALS" "$RUNNER_TEMP/credentials.json"
          (umask 077 && tr -d '\r' <<< "$SECRETS" > "$RUNNER_TEMP/secrets")
          # GitHub hides each line of a secret, but not the value in it.
          sed -n 's/%/%25/g; s/^[^#=]*=\(..*\)/::add-mask::\1/p' "$RUNNER_TEMP/secrets"

          work=(--summary /tmp/summary.md)
          if [[ $ACTION == closed ]]; then work=(--clean); fi
          # With exec a cancel reaches the runner, which then cancels its queries.
          exec docker run --name dbt-pull-request --volume "$RUNNER_TEMP/credentials.json:/credentials.json:ro" \
            --env GOOGLE_APPLICATION_CREDENTIALS=/credentials.json --env GOOGLE_CLOUD_PROJECT \
            --env JOB_ENV --env-file "$RUNNER_TEMP/secrets" \
            --env DBT_RUNNER_LOG_FORMAT=text --entrypoint python dbt-pull-request \
            /app/cloudrun/image/steps.py run ci --pr "$PR" "${work[@]}"

      - id: comment
        name: Comment
        if: ${{ !cancelled() && github.event.action != 'closed' }}
        env:
          GH_TOKEN: ${{ github.token }}
          COMMIT: ${{ github.event.pull_request.head.sha }}
        run: |
          api=repos/$GITHUB_REPOSITORY marker='<!-- dbt-runner ci -->'
          summary=$RUNNER_TEMP/summary.md body=$RUNNER_TEMP/comment.md
          latest=$(gh api "$api/pulls/$PR" | jq -r .head.sha)
          if [[ $latest != "$COMMIT" ]]; then
            echo "A later push has the comment."
            exit 0
          fi

          # The last push's verdict must not stand for this one.
          if docker cp dbt-pull-request:/tmp/summary.md "$summary" && [[ -s $summary && ! -L $summary ]]; then
            cat "$summary" > "$body"
          else
            printf '%s\n' "$marker" "**dbt could not check this commit.** The log says why." > "$body"
          fi
          printf '\n\nCommit %s, [log](%s)\n' "$COMMIT" \
            "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID" >> "$body"

          id=$(gh api --paginate "$api/issues/$PR/comments" | jq -rs --arg marker "$marker" \
            '[.[][] | select(.user.login == "github-actions[bot]" and (.body | startswith($marker)))][0].id // empty')
          if [[ -n $id ]]; then
            gh api --silent --method PATCH "$api/issues/comments/$id" --field "body=@$body"
          else
            gh api --silent --method POST "$api/issues/$PR/comments" --field "body=@$body"
          fi
