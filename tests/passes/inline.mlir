// RUN: mlgraph opt %s -p mlg-inline | filecheck %s

builtin.module {
  // CHECK-NOT: symbol = "square"
  mlg_tensor.func {symbol = "square"} do (%x: f32[4]) {
    %y = mlg_tensor.map(%x, %x) {fn = "multiply"} : f32[4]
    mlg_tensor.yield(%y)
  }
  // CHECK:      symbol = "main"} do (%x: f32[4])
  // CHECK-NEXT:   [[A:%\w+]] = mlg_tensor.map(%x, %x) {fn = "multiply"} : f32[4]
  // The callee's ops take the pin of their call.
  // CHECK-NEXT:   [[B:%\w+]] = mlg_tensor.map([[A]], [[A]]) {fn = "multiply"} attributes {mlg.pin = #mlg_tensor.text<"cpu">}
  // CHECK-NEXT:   mlg_tensor.yield([[B]])
  mlg_tensor.func {symbol = "main"} do (%x: f32[4]) {
    %a = mlg_tensor.call(%x) {callee = "square"} : f32[4]
    %b = mlg_tensor.call(%a) {callee = "square"} attributes {mlg.pin = #mlg_tensor.text<"cpu">} : f32[4]
    mlg_tensor.yield(%b)
  }
}
