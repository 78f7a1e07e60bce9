import pytest

from hermes_tasks.masking.masker import Masker
from hermes_tasks.masking.secret_assignments import find_assigned_secrets, make_approval_finder

for_audit = Masker({}).also_masking(find_assigned_secrets)
for_approval = Masker({}).also_masking(make_approval_finder({}))
FORMS = """
export STRIPE_KEY=§
export A=1 DB_PASSWORD='§' && make
env PGPASSWORD="§" psql -h db
MYSQL_PWD=§ mysql shop
docker run -e API_TOKEN_PROD=§ -e A=b image
docker run --env "SECRET_KEY_BASE=§" image
bash -c 'export GH_PAT=§; gh pr list'
echo "OPENAI_API_KEY=§" >> .env
tool --password=§ --verbose
tool --token § --verbose
tool --api-key '§'
java -Dspring.datasource.password=§ -jar a.jar
curl -H "Authorization: Bearer §" https://example.org
curl -H 'authorization: token §' https://example.org
curl -H 'Authorization: §' https://example.org
curl -H "X-Api-Key: §" https://example.org
curl -H 'Cookie: §' https://example.org
curl -s -u admin:§ https://example.org
curl "https://example.org/?access_token=§&page=2"
curl -d '{"user": "a", "password": "§"}' https://example.org
curl -d "{\\"clientSecret\\":\\"§\\"}" https://example.org
mysql -u root -p§ shop
sshpass -p § ssh host
docker login -u me -p § registry
echo § | docker login --password-stdin
redis-cli -h cache -a § ping
psql -c "ALTER USER me PASSWORD '§'"
aws configure set aws_secret_access_key §
npm config set //example.org/:_authToken §
set -gx API_KEY §
os.environ["STRIPE_KEY"] = "§"
os.environ.setdefault('API_TOKEN', '§')
process.env.API_KEY = '§';
connect(host="db", password="§")
api_key: str = "§"
subprocess.run(["tool", "--password", "§"])
get(url, headers={"Authorization": "Basic §"})
terminal("export STRIPE_KEY=\\"§\\"")
  password: §
+aws_secret_access_key = §
""".strip().split("\n")
ORDINARY = """
export PATH=/opt/bin:$PATH LANG=C.UTF-8
export API_KEY=$OTHER_KEY TOKEN="${A_TOKEN}" SECRET="$(cat secret.txt)" PASSWORD=`pass show db`
export SSH_KEY=~/.ssh/id_ed25519 TOKEN_FILE=token.txt USE_AUTH=true MAX_TOKENS=4096
sort --key=2,3 data && ssh -p 2222 host && mkdir -p build/out && mysql -p shop
docker login --password-stdin --username someone
git commit -m "Refuse the token: expired ones were let in" --author someone
curl -H "Authorization: Bearer $TOKEN" -u "$USER:$PASS" https://example.org
rows.sort(key=operator.itemgetter(1)); cache_key = "users"; token = get_token()
connect(password=password, api_key=settings.api_key, token=os.environ["TOKEN"])
if token == "anything": headers = {"Authorization": f"Bearer {token}"}
web.api_key: Input should be a valid string
pytest tests/test_auth.py::test_login tests/test_token.py:1234
""".strip().split("\n")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", ["swordfish", "Vq83-kz/Tn4w+=="])
def test_a_value_with_a_secret_name_is_masked_in_the_record_and_nowhere_else(form, value):
    text = form.replace("§", value)
    before, after = form.split("§")
    for masked in (for_audit(text), for_approval(text)):
        assert (masked.startswith(f"{before}[redacted-secret:"), masked.endswith(f"]{after}")) == (True, True)
        assert value not in masked
    assert Masker({})(text) == text


@pytest.mark.parametrize("text", ORDINARY)
def test_what_holds_no_secret_stays_readable(text):
    assert for_audit(text) == text


@pytest.mark.parametrize("text", ["echo 'TOKEN='; make clean; echo ''", "KEY='make clean'; $KEY"])
def test_no_code_is_hidden_from_whoever_approves(text):
    assert for_approval(text) == text != for_audit(text)


def test_fields_are_known_by_their_names():
    arguments = {
        "logins": [{"password": "swordfish"}],
        "key": "PROJ-1234",
        "token": "orders",
        "drop": "orders",
    }
    mask = Masker({}).also_masking(make_approval_finder(arguments))
    shown = [mask(it) for it in ("swordfish", "PROJ-1234", "orders")]
    assert shown == ["[redacted-secret:password]", "PROJ-1234", "orders"]
