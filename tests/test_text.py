"""Redaction, control characters, excerpts and coercion."""

import pytest

from lastsignal import as_int, as_seconds, excerpt, safe, shorten

S = "Zq7Xk29vLm4Tb8Rw1Yc5Nd3H"
SECRETS = [
    "sk-ant-api03-" + S,
    "line\\nsk-proj-" + S,
    "ghp_" + S,
    "AIza" + S,
    "xoxb-" + S,
    "hf_" + S,
    "Authorization: Bearer " + S,
    "Authorization: Basic " + S,
    f"eyJhbGciOiJI.eyJzdWIiOiIx.{S}",
    f"postgres://app:{S}@db/main",
    f"redis://:p@ss{S}@cache",
    f'{{"password": "two words {S}"}}',
    f'{{"password": "quote\\"{S}"}}',
    f'"{{\\"api_key\\": \\"{S}\\"}}"',
    f"{{'client_secret': '{S}'}}",
    "DB_PASSWORD=" + S,
    "AWS_SECRET_ACCESS_KEY=" + S,
    f"https://host/path?access_token={S}&x=1",
    "mysql --password " + S,
    "x-api-key: " + S,
    f"-----BEGIN RSA PRIVATE KEY-----\n{S}\n{S}\n-----END RSA PRIVATE KEY-----",
    f"-----BEGIN PRIVATE KEY-----\n{S}",
    "sk-ant-\x1b[0m" + S,
    f"Server=db;Uid=app;Pwd={S};",
    f'deploy --token "{S}"',
    f"deploy --api-key='{S}'",
    f"password=b'{S}'",
    f"api_key=SecretStr('{S}')",
    f"https://{S}@git.example.com/repo",
    f"curl -u ada:{S} https://host",
    f"[('x-api-key', '{S}')]",
    f"<password>{S}</password>",
    f'{{"name": "DB_PASSWORD", "value": "{S}"}}',
    "STRIPE_KEY=" + S,
    "Cookie: theme=dark; session=" + S,
    f"https://host/v1?key={S}",
    f"-u ada:{S} https://host",
    f"wget --user=ada:{S}",
    f"postgres://app:{S},x<y@db/main",
    f"PASSWORD_YENİ={S}",
    f"the tests pass\nthe key point\npassword = {S}\ndone",
    "BILLING_KEY_EU2=" + S[:12],
    "Authorization: SSWS " + S,
    f"mysqldump -u ada -p{S[:9]} shop",
    f"docker login -u ada -p {S[:9]} host",
    f"Command '['sync', '--secret', '{S[:9]}']' returned non-zero exit status 2.",
    f"https://chat.example/webhook/77/{S[:16]}",
    f"db:\n  passphrase:\n    {S[:12]}",
    f"my password is {S[:12]}",
    f"vendor9_{S}",
    f'signingKey: string = "{S[:12]}"',
]


@pytest.mark.parametrize("text", SECRETS)
def test_secrets_are_redacted(text):
    assert S[:8] not in safe(text)
    assert "[redacted]" in safe(text)
    assert safe(safe(text)) == safe(text)


@pytest.mark.parametrize("text", SECRETS)
def test_no_cut_frees_part_of_a_secret(text):
    whole = "word " * 20 + text + "\nword" * 30
    for limit in range(60, len(whole)):
        for shown in (safe(shorten(whole, limit)), excerpt(whole, limit)):
            assert not any(S[start : start + 4] in shown for start in range(len(S) - 3))


@pytest.mark.parametrize(
    "text",
    [
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8",
        "id 6b1f0c52-93de-4a77-8c05-d41e2f7a9b36",
        '{"prompt_tokens": 1200, "max_tokens": 50, "next_page_token": "p2x9"}',
        "invalid token: signature expired",
        "the Bearer token has expired",
        "task-force-for-the-long-winter",
        "https://example.com:8080/a@b",
        '{"password": null}',
        "PWD=/srv/shop",
        "docker run -u 1000:1000 image",
        '{"primary_key": "id", "key": "colour"}',
        "pass: 12 fail: 0",
        "MAIL_TOKEN: is empty",
        "chmod: /etc/secrets: Read-only file system",
        "password: too short",
        "ok: TestPassword (0.2s)",
        "partition_key=tenant-2031",
        "token = fetch_token(user)",
        "API_KEY=$MAIL_KEY",
        "docker run -p 8080:80 image",
        "request req_011CSHoEeqs5C35K2UUqR7Fy failed",
        "no such payment pi_3MtwBwLkdIwHu7ix28a3tqPa",
        "AbstractSingletonProxyFactoryBean2",
        "Größe: 東京 🎃",
    ],
)
def test_look_alikes_are_left_alone(text):
    assert safe(text) == text


def test_control_characters_are_stripped():
    assert safe("\x1b[31ma\x1b]0;title\x07b\x9b2Jc\u202ed\r\x00\ud83de\nf") == "abcde\nf"


@pytest.mark.parametrize(
    "stamp",
    [
        "2026-11-02T09:00:00.5Z",
        "2026-11-02 10:00:00,500+01:00",
        "2026-11-02T09:00:00.500000000",
        "2026-11-02T04:00:00.5-0500",
        1793610000.5,
        1793610000500,
        "1793610000500000000",
        [1793610000, 500_000_000],
    ],
)
def test_times(stamp):
    assert as_seconds(stamp) == pytest.approx(1793610000.5, abs=0.001)


def test_numbers():
    assert [as_int(x) for x in ("1,200", " 7 ", 3.0, "1e3")] == [1200, 7, 3, 1000]
    assert {as_int(x) for x in (float("nan"), float("inf"), 10**400, [], "x")} == {None}
