from streamhash.cli.app import app

app(prog_name="streamhash")
